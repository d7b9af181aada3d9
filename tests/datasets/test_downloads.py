from fedloom.datasets import downloads


def test_a_damaged_download_is_fetched_again(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("FEDLOOM_CACHE", str(tmp_path))
    fetches = []

    def fetch(folder):
        fetches.append(folder)
        (folder / "raw").mkdir(parents=True)
        (folder / "raw" / "labels").write_text("0123")

    def labels_in_a_new_process():
        monkeypatch.setattr(downloads, "_checked", set())
        return downloads.download_once("digits", fetch) / "raw" / "labels"

    file = labels_in_a_new_process()
    assert labels_in_a_new_process() == file and len(fetches) == 1
    file.write_text("0193")
    assert labels_in_a_new_process().read_text() == "0123" and len(fetches) == 2
    assert f"{file} in the cache is damaged" in caplog.text
