# A job says task.data: site:heart, and can name no other path here. Example: {heart: /srv/heart.csv}
data: {heart: heart.csv}
policy:
  approve: each     # or builtin: built-in tasks and algorithms need no approval
  min_examples: 10  # no upload, metric or statistic comes from fewer
  require: []       # secure_aggregation: take only jobs in which the master sees nothing but sums over sites
  peers: []         # the fingerprints of the sites with which this one will form such a sum
  max_epsilon: null # a privacy budget for each data set: only jobs with privacy.unit: example can then use it
