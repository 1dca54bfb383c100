//! A cluster in private namespaces.
