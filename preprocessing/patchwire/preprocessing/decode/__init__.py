"""Reads media: first its headers, then only the pixels that are asked for."""
