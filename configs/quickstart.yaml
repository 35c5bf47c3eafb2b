# A first result in a few minutes on two CPU cores, for a model the size of distilgpt2.
held_out_tokens: 2048
convert:
  tokens: 16000
  epochs: 2
recover:
  tokens: 20000
  evaluations: 2
