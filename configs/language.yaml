# A causal language model. Put your own model and files here, then:
#   python -m ffn_surgery run --config configs/language.yaml
model: distilbert/distilgpt2
out: distilgpt2-swiglu
# Varied text. Leave it out, and the model writes its own.
data: corpus.jsonl
convert:
  tokens: 200000
recover:
  tokens: 500000
evaluate:
  data: test.txt
  # Nothing is exported if this is missed.
  max: {kl: 0.15}
