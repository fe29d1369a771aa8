"""The axes that the word embeddings of distilgpt2 and all-MiniLM-L6-v2 share."""

import pandas as pd
from transformers import AutoModel, AutoTokenizer

import headwater as hw


def words(name, mark):
    """A row for each whole word in lower case. `mark` is how the tokenizer starts a word."""
    weights = AutoModel.from_pretrained(name).get_input_embeddings().weight.detach().numpy()
    tokens = AutoTokenizer.from_pretrained(name).convert_ids_to_tokens(range(len(weights)))
    table = pd.DataFrame(weights, index=tokens)
    table = table[table.index.str.fullmatch(mark + "[a-z]{3,}")]
    return table.rename(index=lambda token: token.removeprefix(mark))


def main():
    tables = (
        words("distilbert/distilgpt2", "Ġ"),
        words("sentence-transformers/all-MiniLM-L6-v2", ""),
    )
    sources = []
    for table in tables:
        result = hw.find_axes(table, 128)
        print(result, end="\n\n")
        sources.append(pd.DataFrame(result.model.transform(table), index=table.index))
    print(hw.measure.compare(*sources))


if __name__ == "__main__":
    main()
