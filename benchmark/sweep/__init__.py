"""From a grid of tasks, seeds and variants to finished runs. In the order in which a sweep uses them:

grid      turns a recipe and the user's flags into checked runs
run       starts one run's process and reads its log
local     runs them on this machine
slurm     runs them as a Slurm job array
progress  shows how far they are, and sums up
"""
