def grade(sample, item):
    return float(item["order"] in sample["output_text"])
