"""A GPU where there is none. Every launch runs as compiled PTX, in the executor of ptx/.

    Triton, cuda_kernel ------------------------------------> gpu.py -> ptx/
    extensions, TileLang, torch.compile -> runtime/ (CUDA's own API) -^

runtime/ needs torch's CUDA build. On any other, thin_front.py has CPU tensors pass for a GPU's.
"""
