# A text classifier. Rerankers, taggers, masked LMs and question answering go the same way.
model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
out: sst2-swiglu
# Columns `sentence` and `label`. Only `evaluate` reads the labels.
data: train.tsv
evaluate:
  data: dev.tsv
