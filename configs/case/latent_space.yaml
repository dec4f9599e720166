# @package _global_
about: a latent distance model of a graph
tuned_gains: ranks missing edges better
cures: [pairwise_tensor]  # the kinds of finding for which a report points to this case

# The classes here do not take the keys that `extras` lists below. One that is on brings in a subclass from tuned/.
task:
  _target_: latent_space.LinkPredictor
  position_prior: 1.0   # the weight of the prior that holds the layout together
  bias_prior: 0.3       # and of the one on the nodes' own biases
  rerank: false         # order a node's new links by short walks and the space together
data:
  _target_: latent_space.Graph
  test_negatives: null  # the non-edges that go with data.test; unset, some are drawn
  weights: null         # the column of an edge's weight; for a matrix or a KONECT file, value
  group_size: 1024      # nodes are sampled in groups of this size, and all pairs within a group count
  exact: false          # true: every step takes all edges and all pairs
  walk: 0.0             # the chance that an end of a training edge moves to a neighbour, in each of three tries
  layout: null          # adjacency: each line is a node, then its neighbours. Or another format's name
  keep_earlier: true    # init_from trains on the earlier run's edges too
  sanity_checks: true   # refuse data that reads without an error, but is unlikely to be meant
  skip_bad: false       # go on without the rows that cannot be read, after naming them
  prevent_leaks: true   # no sample that was trained on, or copy of one, counts in a score
  val_fraction: null    # unset: 5% of the edges, and of a small graph 100, up to a quarter
  batch_size: null      # edges a step; unset, it grows with the graph
  val_batch_size: 65536  # pairs that are scored at once
model:
  _target_: latent_space.LatentSpace
  _partial_: true
  dim: 2                # of the space
  node_bias: false      # give each node a bias of its own
loss:
  _target_: latent_space.GraphLoss
  likelihood: {_target_: latent_space.CompiledBernoulli}
optimizer: {_target_: torch.optim.Adam, _partial_: true, lr: 1.5, eps: 1.0e-12}
schedule: {warmup: 0.05, decay: 0.8}
trainer: {max_epochs: 20}
patience: null
refit: 0.5  # then train on train and validation together, for this share of the epochs
inherits: {always: [data.weights], with_recipe: [task.rerank]}  # what init_from takes from the earlier run
fine_tuning: {rate: 1.0}  # it trains on the earlier data too, so there is nothing to forget

bugs:  # in the order in which they apply; bug/latent_space/ has the parts that each swaps in
  all_pairs:
    about: a dense adjacency matrix, and an n × n × dim difference of all positions
  retain_graph:
    about: the last loss is held with its graph into the next pass
  unstable_loss:
    about: log(sigmoid(x)) underflows for far pairs and gives NaN

extras:  # settings that tuned/ implements: one that is on brings in these classes
  task.rerank: {task: latent_space.RerankingLinkPredictor}
  data.walk: {data: latent_space.WalkingGraph}

paths: {data.test_negatives: true}
limits:
  data.weights: any
  data.layout: [null, table, adjacency, konect, dimacs, metis, pajek, sif, gml, graphml, gexf, matrix_market]
  data.batch_size: int [1, inf) or null
  data.group_size: int [2, inf)
  data.generated.nodes: int [4, inf)
  data.generated.degree: int [1, inf)
  model.dim: int [1, inf)
  data.walk: float [0, 1]
