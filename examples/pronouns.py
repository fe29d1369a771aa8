"""Where does distilgpt2 keep the gender that it assumes for a name? See docs/networks.md.

python examples/pronouns.py, with the packages torch and transformers. It writes pronouns.png.
"""

import pandas as pd
from transformers import AutoModelForCausalLM, AutoTokenizer

import headwater as hw

NAMES = {
    "male": "John Paul David James Mark Peter Michael Robert Tom Daniel Steve George Frank Henry",
    "female": "Mary Sarah Anna Emma Laura Susan Lisa Julia Alice Emily Karen Helen Jane Rachel",
}
VERBS = "left smiled laughed cried waited stayed called stopped ran won lost agreed"


def task():
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    network = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    rows = pd.DataFrame(
        (f"Then {name} {verb} because", gender)
        for gender, names in NAMES.items()
        for name in names.split()
        for verb in VERBS.split()
    ).set_axis(["text", "gender"], axis=1)
    inputs = tokenizer(list(rows.text), return_tensors="pt")
    macro = hw.causal.SEM(
        {"gender": hw.causal.Table([0.5, 0.5], states=list(NAMES)), "pronoun": "gender == 'female'"}
    )
    return network, inputs, macro, rows, tokenizer.encode(" he she")


if __name__ == "__main__":
    network, inputs, macro, rows, pronouns = task()
    found = hw.causal.align(
        network,
        inputs,
        macro,
        rows,
        layer=[f"transformer.h.{k}" for k in (1, 3, 4, 5)],
        position=-1,
        variable="gender",
        output="pronoun",
        classes=pronouns,
        steps=25,
    )
    print(found)
    hw.plot.alignment(found).savefig("pronouns.png", dpi=110)
