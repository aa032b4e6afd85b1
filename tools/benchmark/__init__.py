"""The modules of tools/bench.

`rows` says what is compared, in terms of probes: a probe takes one sample of one contender.
`schedule` interleaves the probes in a `lab`, `record` keeps the samples and `results` pairs them.
`report` makes the table, and `publish` writes it into the manual.
"""
