"""What failures cost a large training cluster, under each way of coping with them."""
