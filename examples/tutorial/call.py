import os

from openai import OpenAI

client = OpenAI(base_url="http://127.0.0.1:8000/v1", api_key=os.environ["WEBSITE_KEY"])
question = "Please cancel order 4821, thanks. Repeat the order number, digits only."
reply = client.chat.completions.create(model="orders", messages=[{"role": "user", "content": question}], temperature=0)
print(reply.choices[0].message.content)
