"""What the app draws. Only these modules, and `serving`, know Streamlit."""
