from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from sites import task

app = ClientApp()


@app.train()
def train(message, context):
    model = task.Net()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    loader, _ = task.load(context.node_config["partition-id"])
    task.fit(model, loader, context.run_config["local-epochs"], message.content["config"]["lr"])
    metrics = MetricRecord({"num-examples": len(loader.dataset)})
    return Message(RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}), reply_to=message)


@app.evaluate()
def evaluate(message, context):
    candidate = task.Net()
    candidate.load_state_dict(message.content["arrays"].to_torch_state_dict())
    _, held_out = task.load(context.node_config["partition-id"])
    metrics = MetricRecord({"num-examples": len(held_out.dataset), **task.score(candidate, held_out)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
