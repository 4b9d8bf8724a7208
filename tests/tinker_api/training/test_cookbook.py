"""tinker-cookbook's own trainers improve the model.

The reinforcement trainer has no default for its learning rate or its answers' length, so its test must choose them.
"""

import json
from itertools import pairwise
from statistics import fmean

import pytest

from tests.support.tasks import MODEL
from tests.support.tinker import run_client

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]

# Otherwise each trainer downloads Tinker's prices.
OFFLINE = """
from tinker_cookbook.utils import cost_estimation
assert cost_estimation._pricing_fetched is False
cost_estimation._pricing_fetched = True
"""
SUPERVISED = f"""{OFFLINE}
import asyncio
from tinker_cookbook.supervised import train
from tinker_cookbook.supervised.data import FromConversationFileBuilder
from tinker_cookbook.supervised.types import ChatDatasetBuilderCommonConfig

common = ChatDatasetBuilderCommonConfig(
    model_name_for_tokenizer=given["model"], renderer_name="role_colon", max_length=200, batch_size=8
)
dataset = FromConversationFileBuilder(common_config=common, file_path="chats.jsonl", test_size=8)
config = train.Config(
    log_path="log", model_name=given["model"], recipe_name="sums", dataset_builder=dataset, **given["settings"]
)
asyncio.run(train.main(config))
"""
REINFORCEMENT = f"""{OFFLINE}
import asyncio, functools
import chz
from tinker_cookbook import renderers
from tinker_cookbook.rl import train
from tinker_cookbook.rl.problem_env import ProblemEnv, ProblemGroupBuilder
from tinker_cookbook.rl.types import RLDataset, RLDatasetBuilder
from tinker_cookbook.tokenizer_utils import get_tokenizer

class StartWithALetter(ProblemEnv):
    def get_question(self):
        return "Say a word."
    def check_answer(self, answer):
        return answer[:1].isascii() and answer[:1].isalpha()
    def check_format(self, answer):
        return True
    def get_reference_answer(self):
        return "word"

class Words(RLDataset):
    def get_batch(self, index):
        renderer = renderers.get_renderer("role_colon", get_tokenizer(given["model"]))
        return [ProblemGroupBuilder(functools.partial(StartWithALetter, renderer), num_envs=48) for _ in range(2)]
    def __len__(self):
        return 24

@chz.chz
class WordsBuilder(RLDatasetBuilder):
    async def __call__(self):
        return Words(), None

config = train.Config(
    log_path="log",
    model_name=given["model"],
    recipe_name="words",
    dataset_builder=WordsBuilder(),
    learning_rate=0.005,
    max_tokens=1,
    async_config=train.AsyncConfig(groups_per_batch=2, sampling_steps_ahead=1) if given["asynchronous"] else None,
)
asyncio.run(train.main(config))
"""


@pytest.fixture
def folder(tmp_path, tiny_entry):
    """The client's folder, in which the cookbook finds the tokenizer under the model's name."""
    (tmp_path / MODEL).parent.mkdir()
    (tmp_path / MODEL).symlink_to(tiny_entry.source)
    return tmp_path


def logged(folder, file, key):
    lines = map(json.loads, (folder / "log" / file).read_text().splitlines())
    return [line[key] for line in lines if key in line]


def write_chats(folder, count):
    turns = [[("user", f"What is {n} and 0?"), ("assistant", f"The sum is {n}.")] for n in range(count)]
    chats = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in turns]
    (folder / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))


def test_the_supervised_trainer_lowers_the_held_out_loss_with_no_setting_changed(server, tenant, folder):
    write_chats(folder, 256)
    run_client(server, tenant.key, folder, SUPERVISED, 800, model=MODEL, settings={})
    held_out = logged(folder, "metrics.jsonl", "test/nll")
    assert len(held_out) > 2
    assert all(later < earlier for earlier, later in pairwise(held_out)), held_out


def test_the_supervised_trainer_lowers_the_held_out_loss_and_goes_on_from_its_own_checkpoint(server, tenant, folder):
    write_chats(folder, 104)
    settings = {"learning_rate": 0.01, "lr_schedule": "constant", "eval_every": 4, "rolling_save_every": 3}
    run_client(server, tenant.key, folder, SUPERVISED, 800, model=MODEL, settings=settings)
    held_out = logged(folder, "metrics.jsonl", "test/nll")
    assert held_out[-1] < 0.7 * held_out[0]
    steps = len(logged(folder, "metrics.jsonl", "train_mean_nll"))
    run_client(server, tenant.key, folder, SUPERVISED, 800, model=MODEL, settings=settings | {"num_epochs": 2})
    losses = logged(folder, "metrics.jsonl", "train_mean_nll")
    assert (len(losses), losses[steps] < held_out[-1]) == (2 * steps, True)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_the_reinforcement_trainer_raises_the_reward(server, tenant, folder, asynchronous):
    run_client(server, tenant.key, folder, REINFORCEMENT, 800, model=MODEL, asynchronous=asynchronous)
    correct = logged(folder, "metrics.jsonl", "env/all/correct")
    assert fmean(correct[-4:]) > fmean(correct[:3]) + 0.25, correct
    if not asynchronous:  # the sampler and the trainer agree on the probabilities
        assert max(map(abs, logged(folder, "metrics.jsonl", "optim/kl_sample_train_v1"))) < 1e-3
