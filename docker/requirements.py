"""Print what setup.cfg requires, with the extras named in the first argument, such as examples,llm."""

import configparser
import sys

setup = configparser.ConfigParser()
setup.read("setup.cfg", encoding="utf-8")
extras = setup["options.extras_require"]
print(setup["options"]["install_requires"])
for extra in sys.argv[1].replace(",", " ").split():
    print(extras.get(extra) or sys.exit(f"EXTRAS: there is no extra '{extra}'. Choose from: {', '.join(extras)}."))
