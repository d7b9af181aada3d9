"""Print what setup.cfg requires, with the extras named in the first argument, such as examples,llm.

Any further argument is a package to leave out.
"""

import configparser
import sys

setup = configparser.ConfigParser()
setup.read("setup.cfg", encoding="utf-8")
extras = setup["options.extras_require"]
requirements = setup["options"]["install_requires"].splitlines()
for extra in sys.argv[1].replace(",", " ").split():
    if extra not in extras:
        sys.exit(f"EXTRAS: there is no extra '{extra}'. Choose from: {', '.join(extras)}.")
    requirements += extras[extra].splitlines()
for requirement in requirements:
    if requirement.partition(">")[0] not in sys.argv[2:]:
        print(requirement)
