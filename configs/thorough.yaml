# For a GPU. Give --data a few hundred megabytes of varied text, or leave it out to sample.
held_out_tokens: 65536
batch_tokens: 8192
convert:
  tokens: 1000000
  epochs: 4
recover:
  tokens: 50000000
  evaluations: 20
