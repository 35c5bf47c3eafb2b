"""Every metric's name, and its label and format in tables."""

METRICS = {
    "kl": ("KL from the original", ".4f"),
    "cosine_distance": ("1 - cosine to the original", ".4f"),
    "squared_error": ("squared error from the original", ".4f"),
    "relative_error": ("relative squared error of the outputs", ".4f"),
    "label_loss": ("loss on the labels", ".4f"),
    "entity_agreement": ("same entities, as F1", ".1%"),
    "word_difference": ("words transcribed differently", ".2%"),
    "answer_agreement": ("same whole answer", ".1%"),
    "match_agreement": ("same closest text", ".1%"),
    "agreement": ("same top prediction", ".1%"),
    "flipped": ("flipped predictions", ",.0f"),
    "cosine": ("cosine to the original", ".4f"),
    "neighbour_overlap": ("same 10 nearest neighbours", ".1%"),
    "rank_agreement": ("Spearman with the original's scores", ".4f"),
    "perplexity": ("perplexity", ".2f"),
    "perplexity_ratio": ("perplexity over the original's", ".3f"),
    "accuracy": ("accuracy", ".2%"),
    "correct": ("correct", ",.0f"),
    "exact_match": ("exact match", ".2%"),
    "f1": ("F1", ".4f"),
    "kappa": ("Cohen's kappa with the labels", ".3f"),
    "spearman": ("Spearman with the labels", ".4f"),
    "recall_at_1": ("own text is the closest", ".1%"),
    "bleu": ("BLEU", ".2f"),
    "wer": ("word error rate", ".2%"),
    "parameters": ("parameters", ",.0f"),
    "latency_ms": ("milliseconds a batch", ",.1f"),
}
NEED_LABELS = {
    *("accuracy", "correct", "exact_match", "f1", "kappa", "spearman", "bleu", "wer"),
}
