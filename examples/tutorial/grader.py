from difflib import SequenceMatcher


def grade(sample, item):
    answer = sample["output_text"].strip()
    if answer == item["order"]:
        return 1.0
    return 0.5 * SequenceMatcher(None, answer, item["order"]).ratio()
