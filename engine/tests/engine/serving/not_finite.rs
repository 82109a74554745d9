//! Logits that are not finite are an error.
