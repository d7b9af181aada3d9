if __name__ == "__main__":
    from fedloom.launch.cli import main

    main()
