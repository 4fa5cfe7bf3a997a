"""FedAvg on Apple's pfl."""

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from workload import BATCH, CLIENTS, LEARNING_RATE, ROUNDS, Net, Scorer, sgd, shards


class Model(Net):
    def loss(self, images, labels, eval=False):
        self.train(not eval)
        return torch.nn.functional.cross_entropy(self(images), labels.long())

    def metrics(self, images, labels):
        # pfl evaluates every client in round 1; the other systems do not, so it is spared.
        return {"images": Weighted(len(labels), 1)}


class Score(TrainingProcessCallback):
    scorer = Scorer()

    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        self.scorer(model.pytorch_model)
        return False, Metrics()


def client_data(client):
    images, labels = clients[client]
    order = torch.randperm(len(labels), device=labels.device)
    return Dataset((images[order], labels[order]))


clients, network = shards(), Model()
data = FederatedDataset(client_data, get_user_sampler("minimize_reuse", list(range(CLIENTS))))
FederatedAveraging().run(
    NNAlgorithmParams(
        ROUNDS, evaluation_frequency=ROUNDS, train_cohort_size=CLIENTS, val_cohort_size=0
    ),
    SimulatedBackend(training_data=data, val_data=None),
    PyTorchModel(network, sgd, torch.optim.SGD(network.parameters(), lr=1.0)),
    NNTrainHyperParams(
        local_batch_size=BATCH, local_num_epochs=1, local_learning_rate=LEARNING_RATE
    ),
    NNEvalHyperParams(local_batch_size=BATCH),
    callbacks=[Score()],
    send_metrics_to_platform=False,
)
