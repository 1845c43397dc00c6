"""GLSL shaders, shipped as SPIR-V so that every card gets the same binary and nobody needs a compiler."""
