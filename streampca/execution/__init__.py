"""Running a pass over a job. It depends on no file format and no formula."""
