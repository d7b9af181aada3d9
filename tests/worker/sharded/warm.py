"""Runs `fedloom` commands in forks of one process that has imported transformers, which saves seconds each.

Reads a line of JSON for each, [folder, arguments], and answers with the exit code. The output goes to folder/log.
"""

import json
import os
import sys

import peft  # noqa: F401
import torch._dynamo
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM, Qwen3ForCausalLM  # noqa: F401

import fedloom.launch.commands
import fedloom.worker.executors.sharded.team  # noqa: F401
from fedloom.launch.cli import main

torch.set_num_threads(1)
for line in sys.stdin:
    folder, arguments = json.loads(line)
    if not (child := os.fork()):
        os.chdir(folder)
        log = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        os.dup2(log, 1)
        os.dup2(log, 2)
        sys.argv = ["fedloom", *arguments]
        try:
            main()
        except SystemExit as end:
            os._exit(end.code or 0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
