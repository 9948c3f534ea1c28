"""What the parts say to each other: one module of messages for each link, and what a pod stores.

A pod outlives an upgrade of the operator, and `inject` output is kept in git. So what the operator reads
or writes never changes meaning, fields are only ever added, and readers ignore what they do not know.
"""
