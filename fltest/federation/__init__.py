"""What a backend is handed inside a cell: it joins the task, the trace and the audit."""
