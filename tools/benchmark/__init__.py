"""The modules of tools/bench.

`rows` says what is compared, in terms of probes: a probe takes one sample of one contender.
`schedule` interleaves the probes in a `lab`, `results` judges the samples and `report` and `chart`
present them.
"""
