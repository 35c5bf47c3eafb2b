# A sentence-transformers model. Its pooling and prompts are kept.
model: sentence-transformers/all-MiniLM-L6-v2
out: minilm-swiglu
data: sentences.csv
sample:
  - How do I reset my password?
  - I cannot log in to my account.
  - The parcel arrived damaged.
evaluate:
  # Columns `sentence1`, `sentence2` and `score`.
  data: scored_pairs.csv
