"""Flower's own FedAvg, for its simulation engine."""

from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from workload import CLIENTS, ROUNDS, Net, Scorer, shards, shuffled_batches, train

client = ClientApp()
server = ServerApp()


@client.train()
def fit(message, context):
    images, labels = shards()[context.node_config["partition-id"]]
    model = Net()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    train(model, shuffled_batches(images, labels))
    metrics = MetricRecord({"num-examples": len(labels)})
    reply = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(reply, reply_to=message)


@server.main()
def main(grid, context):
    model, score = Net(), Scorer()

    def evaluate(server_round, arrays):
        if server_round:
            model.load_state_dict(arrays.to_torch_state_dict())
            score(model)

    strategy = FedAvg(fraction_evaluate=0, min_train_nodes=CLIENTS, min_available_nodes=CLIENTS)
    strategy.start(grid, ArrayRecord(model.state_dict()), ROUNDS, evaluate_fn=evaluate)
