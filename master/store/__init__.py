"""All of a run that outlasts its master.

`opening.py` opens a run, `run.py` commits its rounds, and `migrate.py` reads what earlier releases stored.

The checkpoint format
---------------------
These files lie under `checkpoints/`, and none holds a pickle. All that decides a result is there or in
`arrivals.jsonl`, under a checksum, so a change to `metrics.jsonl` changes no model.

`round-NNNNNN/state.safetensors`
    Under `state/`, the model as flat tensors and the algorithm's state. Under `optimizer/`, the server optimizer's.
`round-NNNNNN/manifest.json`
    The format's number, checksums, and the fields of `Progress`: the job, the defaults that it took, the round, and
    the state of the rules under `stop`, among others.
`clients/XX/HASH/ROUND-CRC.safetensors`
    One client's state after that round. HASH is the start of the SHA-256 of its id. If the state is at the site, the
    file is a receipt, which holds only the round and the checksum.
`best/ROUND-CRC.safetensors`
    The best model, and the earlier ones that a checkpoint can go back to. `best.safetensors` is a link to one.
`versions/ROUND-CRC.safetensors`
    In a buffered run, the model that was sent out in that round, if a checkpoint has clients that still train on it.
`roster.json`, `sites/`
    Each site's client ids, the round at which it entered or was retired, and its clients' sizes if they were counted.
`broadcasts/`
    For an algorithm with its own `load` and `personalize`, the message that a saved model came from.
`results.json`
    The checksums of a finished run's model, summary and `clients.json`.
`name`
    The name of the run's subfolder at each site.
`model.json`, `start.safetensors`
    The names, shapes and dtypes of the model's tensors, and the tensors that each worker receives once.

`arrivals.jsonl` lies beside `checkpoints/`. Each of its lines is one `Arrivals`, with a `crc` of its own.

A checkpoint does not copy the clients' state. It refers to each client's newest file up to its own round, so a client
has at most `checkpoint.keep` + 2 files. If clients have models of their own, those of the best rounds stay too.

Writing and resuming
--------------------
The master first flushes the clients' files and `metrics.jsonl` to disk. It then writes the round's folder under a
hidden name, flushes it, and renames it. So a crash never leaves half a checkpoint.

A resume checks the CRC-32 of the round's files and of the clients' files that were written since the checkpoint
before, and that no client's file is missing. An older client's file is checked when it is read.

A damaged `metrics.jsonl` or best model decides no later model, so a resume warns and goes on. It refuses only if a
change under `stop` needs those lines. A fork, and the commands that read a run, refuse a damaged file and name it. They
check it against `checkpoints/`, so lines after the newest checkpoint, and a folder without one, go unchecked.
"""
