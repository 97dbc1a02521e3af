"""Tables and figures from run directories and score files. In the order in which the data flows:

runs         reads the files
methods      decides which runs may be pooled
comparisons  decides on which tasks methods are compared
stats        computes aggregates and their intervals
figures      draws them
tables       sets them in Markdown
page         arranges both in report.md
exports      writes them as CSV and in rliable's layout
output       replaces an earlier report, and nothing else
"""
