"""These rules work in whole numbers. Int8 networks use them on cores without an FPU."""
