# DiLoCo (Douillard et al. 2023): each site takes many AdamW steps by itself, and the master takes one Nesterov step
# on their mean. This trains a GPT of 0.44 million weights on bytes, from random weights. Needs the llm extra.
# data/tinyshakespeare.txt is data/tinyshakespeare/input.txt of github.com/karpathy/char-rnn.
task:
  name: text
  config:
    {model_type: gpt2, n_layer: 2, n_embd: 128, n_head: 4, n_positions: 64, resid_pdrop: 0, embd_pdrop: 0, attn_pdrop: 0}
  data: data/tinyshakespeare.txt       # or a folder, with a file or a subfolder for each client
  partition: {name: iid, clients: 4}
  holdout: 0.05                        # the end of the text is the test set
rounds: 12
client:
  optimizer: {name: adamw, lr: 2e-3, betas: [0.9, 0.95], weight_decay: 0.1}
  steps: 50
  batch_size: 4
  clip: 1.0
  state: keep                          # AdamW's moments last from round to round,
  state_at: site                       # and never cross the link
server:
  optimizer: {name: sgd, lr: 0.7, momentum: 0.9, nesterov: true}
eval: {every: 2}
cluster: {workers: 2}
out: runs/diloco
