//! The Strata engine. Its stable interfaces are the `strata` command and its HTTP routes.
