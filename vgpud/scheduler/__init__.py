"""An extender for the stock kube-scheduler, which sees only a node's totals."""
