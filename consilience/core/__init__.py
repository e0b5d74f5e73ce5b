"""What every engine needs: aligned input, chunked execution and fast elementary functions."""
