"""The task that `tunery demo` trains on, which turns parcel bookings into JSON. It has a dataset and a grader."""
