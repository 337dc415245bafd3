//! Lends this host's memory to Farleaf clients.
