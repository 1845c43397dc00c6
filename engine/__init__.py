"""Declarations, cases, judging, search and records. Nothing here touches a device."""
