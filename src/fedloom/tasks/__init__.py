"""Built-in tasks, imported only when a job names them."""

BUILT_IN = {
    "cifar10": "fedloom.tasks.cifar:Cifar10",
    "cifar100": "fedloom.tasks.cifar:Cifar100",
    "csv": "fedloom.tasks.tabular:Csv",
    "digits": "fedloom.tasks.digits:Digits",
    "dpo": "fedloom.tasks.llm.dpo:Dpo",
    "emnist": "fedloom.tasks.mnist:Emnist",
    "fashion-mnist": "fedloom.tasks.mnist:FashionMnist",
    "femnist": "fedloom.tasks.femnist:Femnist",
    "image-folder": "fedloom.tasks.image_folder:ImageFolder",
    "mnist": "fedloom.tasks.mnist:Mnist",
    "sft": "fedloom.tasks.llm.sft:Sft",
    "shakespeare": "fedloom.tasks.shakespeare:Shakespeare",
    "text": "fedloom.tasks.llm.text:Text",
}
