"""Runs a training pool's replica that has several GPUs as a group of processes, on one node or on several.

The leader is the process that the control plane knows. It is rank 0, and the first process of node 0. Each node's first
process is also its first rank, if it has any, and starts a process for each of the others. All processes but the leader
are followers.

They meet at a `TCPStore` that the leader holds. There the leader publishes its orders, and each follower writes a
status twice a second. Nothing is ever restarted: whoever notices a loss ends, and so do all the others.
"""
