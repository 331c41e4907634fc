"""The public functions and the model class. Options are parsed and sources are opened here."""
