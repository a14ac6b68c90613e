"""Hand-written Ray Tune sweeps, which `benchmarks.sweeps` times as baselines.

python -m benchmarks.peers stock|expert SPACE [PATH=VALUE ...]

Stock is Tuner + OptunaSearch + MLflowLoggerCallback around the literal float32 method, with the
data loaded once. Expert adds actor reuse, bf16, channels-last and fused Adam. Both get medsweep's
reader and metrics, so that the three sides do the same work.
"""

import copy
import json
import os
import sys
from dataclasses import replace
from pathlib import Path

from analysis.mlflow_store.location import make_sqlite_uri
from analysis.mlflow_store.offline import OFFLINE_ENVIRONMENT
from search.backend.ray_tune import cluster, reaper

os.environ |= OFFLINE_ENVIRONMENT | cluster.make_private_environment()

import optuna
import torch
from ray import tune
from ray.air.integrations.mlflow import MLflowLoggerCallback
from ray.tune.search.optuna import OptunaSearch

from harness.toy import Toy
from search.driver.preparation import read_dataset
from search.events import ignore_event
from search.scheduler.plan import make_plan
from spaces.loader import load_space, parse_override
from trainables.contract import Context
from trainables.runtime.runner import reseed_generators
from trainables.runtime.scoring import evaluate_model


def build_literal_contrastive(params, context, expert):
    from harness.reference.literal_contrastive import LiteralContrastive
    from trainables.contrastive import Contrastive

    config = replace(Contrastive.Config(**params), precision="auto" if expert else "float32")
    model = Contrastive(config, context)
    literal = LiteralContrastive(config, context.train.shape[0], context.device, expert)
    literal.f.register_forward_hook(lambda module, inputs, output: output.float())
    literal.f.features = model.nets.f.features
    model.nets.f, model.nets.z, model.nets.p = literal.f, literal.z, literal.p
    model.m, model.optimiser = literal.m, literal.optimiser
    model.untrained = copy.deepcopy(literal.f).eval()
    model.step = lambda *batch: {"loss": literal.step(*batch)}
    return model


class Peer(tune.Trainable):
    def setup(self, config, fixed, data, epochs, expert):
        self.fixed, self.data, self.epochs, self.expert = fixed, data, epochs, expert
        self.reset_config(config)

    def reset_config(self, config):
        params, train = self.fixed | config, self.data and self.data.train
        context = Context(train, torch.device("cpu"), self.epochs, 0)
        reseed_generators(0, 0)
        if train is None:
            self.model = Toy(Toy.Config(**params), context)
        else:
            self.model = build_literal_contrastive(params, context, self.expert)
        return True

    def step(self):
        epoch = self.iteration + 1
        reseed_generators(0, epoch)
        metrics = self.model.train_epoch(epoch)
        validation = self.data and self.data.val
        scores = evaluate_model(self.model, validation, epoch == self.epochs).metrics
        return metrics | scores | {"done": epoch == self.epochs}

    def save_checkpoint(self, checkpoint_dir):
        torch.save(self.model.state_dict(), Path(checkpoint_dir, "weights.pt"))


def main(side, space_name, *overrides):
    plan = make_plan(load_space(space_name, True, list(map(parse_override, overrides))))
    space, expert, data = plan.space, side == "expert", read_dataset(plan, ignore_event)
    [(metric, mode)] = space.objective.items()
    if space.sampler == "grid":
        sampler, trials = (
            optuna.samplers.GridSampler(space.searched, 0),
            len(list(space.iter_points())),
        )
    else:
        sampler, trials = optuna.samplers.RandomSampler(0), space.trials
    cluster.start_embedded_ray(cluster.get_local_node(), reaper.start_reaper())
    tracker = MLflowLoggerCallback(
        make_sqlite_uri(Path("mlflow.db").absolute()), experiment_name=side
    )
    results = tune.Tuner(
        tune.with_parameters(
            Peer, fixed=space.fixed, data=data, epochs=space.epochs, expert=expert
        ),
        tune_config=tune.TuneConfig(
            search_alg=OptunaSearch(plan.search_space.distributions, metric, mode, sampler=sampler),
            num_samples=trials,
            reuse_actors=expert,
            max_concurrent_trials=int(cluster.get_local_node().cpus) if expert else None,
        ),
        run_config=tune.RunConfig(storage_path=str(Path.cwd()), callbacks=[tracker], verbose=0),
    ).fit()
    Path("scores.json").write_text(json.dumps([result.metrics[metric] for result in results]))


if __name__ == "__main__":
    main(*sys.argv[1:])
