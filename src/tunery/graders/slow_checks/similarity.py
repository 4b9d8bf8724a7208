"""The `text_similarity` grader, which compares an answer with a reference by a metric that runs from 0 to 1."""

import re
from types import SimpleNamespace
from typing import Any


def grade(sample: str, item: dict[str, Any]) -> float:
    reference, metric = item["reference"], item["metric"]
    if metric == "fuzzy_match":
        from rapidfuzz import fuzz, utils

        return fuzz.WRatio(sample, reference, processor=utils.default_process) / 100
    if metric == "bleu":
        from sacrebleu import sentence_bleu

        return min(1.0, sentence_bleu(sample, [reference]).score / 100)
    if metric == "gleu":
        from nltk.translate.gleu_score import sentence_gleu

        return float(sentence_gleu([_words(reference)], _words(sample)))
    from rouge_score.rouge_scorer import RougeScorer

    kind = "rouge" + metric.removeprefix("rouge_").upper()
    # The library's own tokenizer drops every letter outside ASCII.
    scorer = RougeScorer([kind], tokenizer=SimpleNamespace(tokenize=_words))
    return float(scorer.score(reference, sample)[kind].fmeasure)


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())
