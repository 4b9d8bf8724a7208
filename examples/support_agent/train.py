"""Trains a support agent that must look an order up before it answers: first by example, and then with GRPO.

    python examples/support_agent/train.py

It needs a running server and TUNERY_API_KEY. The last part serves a customer with the stock `openai` client.
"""

import json
import os
import random
from pathlib import Path

import environment as desk
from openai import OpenAI

from tunery import Environment, Tunery

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct-tools"
DESK = Environment(Path(__file__).with_name("environment.py"), max_turns=3)
QUESTIONS = {
    "city": ["Where is order {} now?", "Which city has my parcel {} reached?", "I cannot find order {}. Where is it?"],
    "arrives": ["When will order {} arrive?", "What day is parcel {} due?", "Order {}: how long must I wait for it?"],
    "carrier": ["Who is delivering order {}?", "Which company has parcel {}?", "I want to ring the courier of {}."],
}
ANSWERS = {"city": "It is in {}.", "arrives": "It arrives on {}.", "carrier": "It is with {}."}
TOKENS = 56


def row(order, wordings=3):
    chance = random.Random(order)
    asks = chance.choice(list(QUESTIONS))
    question = chance.choice(QUESTIONS[asks][:wordings]).format(order)
    facts = {name: chance.choice(values) for name, values in desk.VALUES.items()}
    return {"messages": [{"role": "user", "content": question}], "order": order, "asks": asks, **facts}


def example(item, tools):
    call = {"function": {"name": "find_order", "arguments": {"order_id": item["order"]}}}
    turns = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": json.dumps({name: item[name] for name in desk.VALUES})},
        {"role": "assistant", "content": ANSWERS[item["asks"]].format(item[item["asks"]])},
    ]
    return {"messages": item["messages"] + turns, "tools": tools}


def succeeded(sample, item):
    return float(sample["environment_reward"] == 1)


client, orders = Tunery(), random.Random(0).sample(range(1000, 10_000), 400)
held_out, training = list(map(row, orders[:60])), list(map(row, orders[100:]))
tools = client.environments.play(DESK, training[:1]).tools

# The examples have one wording of each question. The other two are left to the reward.
examples = [example(row(order, wordings=1), tools) for order in orders[60:100]]
settings = {"batch_size": 4, "n_epochs": 3, "seed": 1}
taught = client.jobs.wait(client.jobs.create(model=BASE, data=examples, method="supervised", **settings), progress=True)

settings = {"max_steps": 16, "batch_size": 6, "max_completion_tokens": TOKENS, "seed": 1}
job = client.jobs.create(model=taught.fine_tuned_model, data=training, environment=DESK, **settings)
agent = client.jobs.wait(job, progress=True).fine_tuned_model

stages = {"Untrained": BASE, "After supervised training": taught.fine_tuned_model, "After GRPO": agent}
evaluation = client.evaluations.create(
    models=[{"model": model, "label": label} for label, model in stages.items()],
    data=held_out,
    environment=DESK,
    grader=succeeded,
    max_completion_tokens=TOKENS,
    concurrency=20,
)
for result in client.evaluations.wait(evaluation).results:
    print(f"{result.label}: {result.score.mean:.0%} of {len(held_out)} held-out customers")

base_url = os.environ.get("TUNERY_BASE_URL", "http://127.0.0.1:8000")
openai = OpenAI(base_url=f"{base_url}/v1", api_key=os.environ["TUNERY_API_KEY"])
desk.reset(customer := held_out[0])
messages = list(customer["messages"])
for _ in range(3):
    reply = openai.chat.completions.create(model=agent, messages=messages, tools=tools, temperature=0)
    messages.append(message := reply.choices[0].message)
    for call in message.tool_calls or []:
        result = desk.find_order(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)})
    if not message.tool_calls:
        break
print(f"{customer['messages'][0]['content']} {message.content} (The desk has {customer[customer['asks']]}.)")
