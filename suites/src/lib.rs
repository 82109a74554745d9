//! Suites, arms and prompt text of `strata-bench`. Internal to Strata: nothing here is a stable interface.
#![doc(hidden)]
