EthosUTarget = None
