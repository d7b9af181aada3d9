"""TRL's DPO loss, gradients and metrics for the policy, the reference and the tokens in a folder."""

import json
import sys
from pathlib import Path

from datasets import Dataset  # isort: skip
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer

folder = Path(sys.argv[1])
policy, reference = (AutoModelForCausalLM.from_pretrained(folder / name) for name in ("policy", "reference"))
trainer = DPOTrainer(
    policy,
    reference,
    DPOConfig(str(folder), use_cpu=True, bf16=False, report_to=[], gradient_checkpointing=False),
    train_dataset=Dataset.from_list([{"prompt": "not", "chosen": " used", "rejected": " here"}]),
    processing_class=AutoTokenizer.from_pretrained(folder / "policy", pad_token="</s>"),
)
batch = trainer.data_collator(json.loads((folder / "pairs.json").read_text()))
loss = trainer.compute_loss(policy.train(), batch)
loss.backward()
save_file({name: weight.grad for name, weight in policy.named_parameters()}, folder / "gradients.safetensors")
metrics = {name: values[-1] for name, values in trainer._metrics["train"].items()}
(folder / "metrics.json").write_text(json.dumps(metrics | {"loss": loss.item()}))
