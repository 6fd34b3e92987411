//! Links between the ranks of an oxccl communicator.
