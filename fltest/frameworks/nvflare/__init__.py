"""NVFlare: the FedAvg controller, or the FedOpt recipe for server optimizers."""
