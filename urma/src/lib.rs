//! Safe URMA, the verbs of UnifiedBus.
