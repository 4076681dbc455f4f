"""Recurrent layers: Gated DeltaNet and Mamba2, on state that lies in pages."""
